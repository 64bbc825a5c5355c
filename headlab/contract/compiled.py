"""What the heads that run on our Numba kernels have in common."""

from cache.draws.sampler import Shape
from cache.options import option
from headlab.contract.head import Head
from headlab.episodes.batch import Batch


class KernelHead(Head):
    """A head that runs on our kernels, which gather nothing and release the GIL."""

    threadsafe = True

    def block_size(self, shape: Shape, dim: int) -> int:
        # One rule for all, since heads of one block size share their work.
        products = shape.supports * (shape.supports + shape.query_rows)
        return 2**22 // (products + shape.max_ways * dim)


class MeansHead(KernelHead):
    """A head that needs only the class means, and so holds little for each episode."""

    def block_size(self, shape: Shape, dim: int) -> int:
        held = shape.max_ways * (dim + shape.query_rows) + shape.supports
        return max(super().block_size(shape, dim), 2**20 // held)


class SimilarityHead(KernelHead):
    """A head that needs the support's similarities to the queries, and no Gram matrix."""

    def block_size(self, shape: Shape, dim: int) -> int:
        return max(super().block_size(shape, dim), 2**19 // (shape.supports * shape.query_rows))


class FittedHead(KernelHead):
    """A head that solves a problem on the support, or on its augmented views."""

    def fitted_on(self, batch: Batch) -> Batch:
        views = self.views_used(batch.support_table.views)
        return batch.with_augmented_support(views) if views else batch

    @staticmethod
    def scores_by_similarity(batch: Batch, planes: int) -> bool:
        """Whether weighing support-query similarities beats forming `planes` normals first.

        The similarities get a head start, since other heads and grid points share them.
        """
        return batch.supports <= max(32, planes)


class Augmented(FittedHead):
    """Mix in to fit on augmented views of each support image, and on no clean one."""

    needs_views = True
    views: int = option(5, "Views of each support image; fewer if the store has fewer.", least=1)

    def views_used(self, available: int) -> int:
        return min(self.views, available)

    def block_size(self, shape: Shape, dim: int) -> int:
        return super().block_size(shape._replace(max_shots=shape.max_shots * self.views), dim)
