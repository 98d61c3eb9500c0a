"""AdaPoinTr, of github.com/yuxumin/PoinTr.

It has no symmetry branch. F_k is its encoder's memory, which describes the observed part, and F_s its
decoder's queries, which describe the predicted shape.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .guarded_loss import guard_loss, restore_loss
from .host import HostClouds, HostSizes
from .staged import Handed, StagedAdapter
from .views import replaying_view, tapped_view


class AdaPoinTrAdapter(StagedAdapter):
    """It returns (coarse, dense), and in training (coarse, denoised coarse, denoised fine, dense)."""

    known_by = ("base_model", "decode_head", "num_query", "factor", "trans_dim", "loss_func")
    taps = ("base_model", "base_model.mem_link")
    fine_stage = ("increase_dim", "reduce_map", "decode_head")

    def sizes(self, host: Any) -> HostSizes:
        return HostSizes(host.num_query, host.factor, host.trans_dim, host.trans_dim, host.trans_dim)

    def read(self, result: Any, tapped: dict[str, Any]) -> HostClouds:
        queries = tapped["base_model"][0][:, : result[0].shape[1]]
        return HostClouds(result[-1], result[0], tapped["base_model.mem_link"], queries, queries)

    def run(self, host: Any, *args: Any, **kwargs: Any) -> Any:
        if not (host.training and host.freeze_host):
            return super().run(host, *args, **kwargs)
        # A frozen host runs as it will at test time, without the denoising queries that only train it.
        host.training = False  # This is a view, which lasts for this call alone.
        coarse, dense = super().run(host, *args, **kwargs)
        return coarse, coarse[:, :0], dense[:, :0], dense

    def loss(self, host: Any, result: Any, gt: Tensor, *args: Any, **kwargs: Any) -> Any:
        coarse, *denoised, dense = result
        if not denoised or denoised[0].shape[1] == 0:
            return gt.new_zeros(()), host.loss_func(coarse, gt) + host.loss_func(dense, gt)
        return super().loss(host, result, gt, *args, **kwargs)

    def run_coarse(self, host: Any, scan: Tensor) -> Handed:
        tapped: dict[str, Any] = {}
        transformer = tapped_view(host.base_model, ["mem_link"], tapped)
        if not hasattr(host, "decode_head"):  # The denoising queries' loss passes through that head.
            transformer.training = False
        queries, coarse, _ = transformer(scan)
        return queries, coarse, tapped["mem_link"]

    def read_coarse(self, host: Any, handed: Handed) -> HostClouds:
        queries, coarse = (rows[:, : host.num_query] for rows in handed[:2])
        return HostClouds(coarse, coarse, handed[2], queries, queries)

    def run_fine(self, host: Any, scan: Tensor, handed: Handed, coarse: Tensor) -> Any:
        noisy = handed[1][:, host.num_query :]
        output = handed[0], torch.cat([coarse, noisy], dim=1), noisy.shape[1]
        return self.run(replaying_view(host, {"base_model": output}), scan)

    def assemble(self, host: Any, scan: Tensor, coarse: Tensor, fine: Tensor, dense: Tensor) -> Any:
        return coarse, dense

    def attach(self, host: nn.Module) -> None:
        guard_loss(host)

    def detach(self, host: nn.Module) -> None:
        restore_loss(host)
