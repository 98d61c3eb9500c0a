# Train only the refiner on PCN. Give the trained stock model with --start_ckpts.
model:
  NAME: AdaPoinTrSUMI
  sumi: {freeze_host: true}
  # The sizes of the stock PCN model.
  num_query: 512
  num_points: 16384
  center_num: [512, 256]
  global_feature_dim: 1024
  encoder_type: graph
  decoder_type: fc
  encoder_config:
    <<: &blocks {embed_dim: 384, num_heads: 6, k: 8, n_group: 2, mlp_ratio: 2.0}
    depth: 6
    block_style_list: [attn-graph, attn, attn, attn, attn, attn]
    combine_style: concat
  decoder_config:
    <<: *blocks
    depth: 8
    self_attn_block_style_list: &styles [attn-graph, attn, attn, attn, attn, attn, attn, attn]
    self_attn_combine_style: concat
    cross_attn_block_style_list: *styles
    cross_attn_combine_style: concat

total_bs: 16
step_per_update: 1
max_epoch: 10
optimizer: {type: AdamW, kwargs: {lr: 0.001, weight_decay: 0.0005}}
scheduler: {type: LambdaLR, kwargs: {decay_step: 1, lr_decay: 0.7, lowest_decay: 0.02}}

dataset:
  train: {_base_: cfgs/dataset_configs/PCN.yaml, others: {subset: train}}
  val: {_base_: cfgs/dataset_configs/PCN.yaml, others: {subset: test}}
  test: {_base_: cfgs/dataset_configs/PCN.yaml, others: {subset: test}}
consider_metric: CDL1
