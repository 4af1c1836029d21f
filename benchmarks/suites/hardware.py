"""GEMMs that are sparse or scheduled by hand, beside TileLang and the dense product of cuBLAS."""

from benchmarks.case import Candidate, tile_candidates
from benchmarks.programs import program
from benchmarks.suites.gemm import FIELDS, Gemm


class ClusterGemm(Gemm):
    name, shapes = "cluster_gemm", ((128, 256, 64, 4, 256), (128, 128, 64, 5, 256))

    def __post_init__(self):
        super().__post_init__()
        self.title = f"{self.name} {self.title}"

    def build(self, library, **shape):
        return program(library, f"benchmarks.hardware.{self.name}")(self.m, self.n, self.k, **shape)

    def arguments(self, t):
        return t.a, t.b, *t.outputs

    def candidates(self):
        shapes = [dict(zip(FIELDS, shape)) for shape in self.shapes]
        for library in ("tilewright", "tilelang"):
            yield from tile_candidates(library, self.build, shapes, self.arguments)
        yield Candidate("vendor", "cuBLAS", self.cublas)


class SparseGemm(ClusterGemm):
    name, shapes = "sparse_gemm", ((128, 256, 128, 2, 256), (256, 128, 128, 3, 256), (128, 128, 64, 3, 128))

    def tensors(self, device):
        from tilewright.sparse import compress

        t = super().tensors(device)
        fours = t.a.view(self.m, -1, 4)
        fours.scatter_(-1, fours.abs().argsort(-1)[..., :2], 0)
        t.compressed = compress(t.a)
        return t

    def arguments(self, t):
        return *t.compressed, t.b, *t.outputs


class DeclaredGemm(ClusterGemm):
    name = "declared_gemm"


class EmittedGemm(ClusterGemm):
    name = "emitted_gemm"


def cases():
    return [kind(4096, 4096, 4096) for kind in (ClusterGemm, SparseGemm, DeclaredGemm, EmittedGemm)]
