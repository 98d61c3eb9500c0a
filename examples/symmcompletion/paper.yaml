# The paper's network, batch size and epochs, from scratch on PCN.
# The optimiser and schedule are the host's.
model:
  NAME: SymmCompletionSUMI
  sumi: {variant: paper, stage: fine}
  # The sizes of the stock PCN model.
  up_factors: "2, 8"
  include_input: false

total_bs: 16
step_per_update: 1
max_epoch: 350
optimizer: {type: AdamW, kwargs: {lr: 0.0002, weight_decay: 0.0005}}
scheduler: {type: WarmUpCosLR, kwargs: {warmup_epoch: 20, max_epoch: 350, lr_max: 0.0002, lr_min: 0.00001}}

dataset:
  train: {_base_: cfgs/dataset_configs/PCN.yaml, others: {subset: train}}
  val: {_base_: cfgs/dataset_configs/PCN.yaml, others: {subset: test}}
  test: {_base_: cfgs/dataset_configs/PCN.yaml, others: {subset: test}}
consider_metric: CDL1
