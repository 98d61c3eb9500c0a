"""`sumi-refiner ...` where there is no GPU, with the hosts' hard-coded CUDA calls made harmless."""

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from sumi_refiner.cli import main

if not torch.cuda.is_available():
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **kwargs: self
    torch.cuda.set_device = lambda device: None
    torch.cuda.synchronize = lambda: None
    torch.cuda.device_count = lambda: 1
    start_group, wrap = distributed.init_process_group, DistributedDataParallel.__init__
    distributed.init_process_group = lambda backend: start_group("gloo")
    DistributedDataParallel.__init__ = lambda self, module, device_ids, **options: wrap(
        self, module, **options
    )

main()
