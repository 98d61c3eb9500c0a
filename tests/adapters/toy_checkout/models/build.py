class Registry(dict):
    def register_module(self, name, force, module):
        self[name] = module


MODELS = Registry()
