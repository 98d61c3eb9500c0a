"""AdaPoinTr, of github.com/yuxumin/PoinTr.

It has no symmetry branch. F_k is its encoder's memory, which describes the observed part, and F_s its
decoder's queries, which describe the predicted shape.
"""

from typing import Any

from torch import Tensor, nn

from .guarded_loss import guard_loss, restore_loss
from .host import HostAdapter, HostClouds, HostSizes


class AdaPoinTrAdapter(HostAdapter):
    """It returns (coarse, dense), and in training (coarse, denoised coarse, denoised fine, dense)."""

    known_by = ("base_model", "decode_head", "num_query", "factor", "trans_dim", "loss_func")
    taps = ("base_model", "base_model.mem_link")

    def sizes(self, host: Any) -> HostSizes:
        return HostSizes(host.num_query, host.factor, host.trans_dim, host.trans_dim, host.trans_dim)

    def read(self, result: Any, tapped: dict[str, Any]) -> HostClouds:
        queries = tapped["base_model"][0][:, : result[0].shape[1]]
        return HostClouds(result[-1], result[0], tapped["base_model.mem_link"], queries, queries)

    def run(self, host: Any, *args: Any, **kwargs: Any) -> Any:
        if not (host.training and host.freeze_host):
            return super().run(host, *args, **kwargs)
        # A frozen host runs as it will at test time, without the denoising queries that only train it.
        host.training = False  # An adapter with taps gets a view, which lasts for this call alone.
        coarse, dense = super().run(host, *args, **kwargs)
        return coarse, coarse[:, :0], dense[:, :0], dense

    def loss(self, host: Any, result: Any, gt: Tensor, *args: Any, **kwargs: Any) -> Any:
        coarse, denoised_coarse, _, dense = result
        if denoised_coarse.shape[1] == 0:
            return gt.new_zeros(()), host.loss_func(coarse, gt) + host.loss_func(dense, gt)
        return super().loss(host, result, gt, *args, **kwargs)

    def attach(self, host: nn.Module) -> None:
        guard_loss(host)

    def detach(self, host: nn.Module) -> None:
        restore_loss(host)
