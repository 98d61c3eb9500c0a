# Train only the refiner on PCN. Give the trained stock model with --start_ckpts.
model:
  NAME: SymmCompletionSUMI
  sumi: {freeze_host: true}
  # The sizes of the stock PCN model.
  up_factors: "2, 8"
  include_input: false

total_bs: 16
step_per_update: 1
max_epoch: 10
optimizer: {type: AdamW, kwargs: {lr: 0.001, weight_decay: 0.0005}}
scheduler: {type: WarmUpCosLR, kwargs: {warmup_epoch: 1, max_epoch: 10, lr_max: 0.001, lr_min: 0.00002}}

dataset:
  train: {_base_: cfgs/dataset_configs/PCN.yaml, others: {subset: train}}
  val: {_base_: cfgs/dataset_configs/PCN.yaml, others: {subset: test}}
  test: {_base_: cfgs/dataset_configs/PCN.yaml, others: {subset: test}}
consider_metric: CDL1
