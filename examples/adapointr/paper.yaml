# The paper's "AdaPoinTr + Ours", batch size and epochs, from scratch on PCN.
# The optimiser and schedules are the host's.
model:
  NAME: AdaPoinTrSUMI
  sumi: {variant: paper, stage: fine}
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
max_epoch: 350
optimizer: {type: AdamW, kwargs: {lr: 0.0001, weight_decay: 0.0005}}
scheduler: {type: LambdaLR, kwargs: {decay_step: 21, lr_decay: 0.9, lowest_decay: 0.02}}
bnmscheduler: {type: Lambda, kwargs: {decay_step: 21, bn_decay: 0.5, bn_momentum: 0.9, lowest_decay: 0.01}}

dataset:
  train: {_base_: cfgs/dataset_configs/PCN.yaml, others: {subset: train}}
  val: {_base_: cfgs/dataset_configs/PCN.yaml, others: {subset: test}}
  test: {_base_: cfgs/dataset_configs/PCN.yaml, others: {subset: test}}
consider_metric: CDL1
