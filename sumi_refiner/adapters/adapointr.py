"""AdaPoinTr, of github.com/yuxumin/PoinTr.

It has no symmetry branch. F_k is its encoder's memory, which describes the observed part, and F_s its
decoder's queries, which describe the predicted shape.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .host import HostOutput, PatchedHost, Sizes
from .views import Tap, view_of


class AdaPoinTrAdapter(PatchedHost):
    """Returns (coarse, dense), and in training (coarse, denoised coarse, denoised fine, dense)."""

    host_attributes = ("base_model", "decode_head", "num_query", "factor", "trans_dim")

    base_model: Any
    loss_func: Any

    @staticmethod
    def read_sizes(host: Any) -> Sizes:
        return Sizes(host.num_query, host.factor, host.trans_dim, host.trans_dim)

    def run_host(self, partial: Tensor) -> HostOutput:
        memory = Tap(self.base_model.mem_link)
        transformer = Tap(view_of(self.base_model, mem_link=memory))
        host = view_of(self, base_model=transformer, training=self.training and not self.freeze_host)
        clouds = self.host_class.forward(host, partial)
        if self.training and self.freeze_host:
            # A frozen host runs as it will at test time, without the denoising queries that only train it.
            coarse, dense = clouds
            clouds = (coarse, coarse[:, :0], dense[:, :0], dense)
        queries = transformer.output[0][:, : clouds[0].shape[1]]
        return HostOutput(clouds, memory.output, queries, queries)

    def host_loss(self, clouds: Sequence[Tensor], gt: Tensor, *args: Any, **kwargs: Any) -> Any:
        coarse, denoised_coarse, _, dense = clouds
        if denoised_coarse.shape[1] == 0:
            return gt.new_zeros(()), self.loss_func(coarse, gt) + self.loss_func(dense, gt)
        return super().host_loss(clouds, gt, *args, **kwargs)
