"""The posterior sampler: a chunked, seeded loop over cells and posterior draws."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from totalvi._utils.limits import check_memory
from totalvi.data import CellData
from totalvi.data.dataset import convert_indices_to_mask
from totalvi.model.posterior._noise import (
    compute_stream_states,
    create_generators,
    generate_shared_noise,
)
from totalvi.model.posterior._samples import PosteriorSamples
from totalvi.module import EncoderOutput, Minibatch, Noise, TotalVIModule
from totalvi.train import to_minibatch

# Approximate element count of the largest intermediate tensor, so that it fits in the CPU cache.
_CHUNK_VALUE_COUNT = 2**21
_MAX_NOISE_VALUES = 2**24
_MAX_CHUNK_CELLS, _MIN_CHUNK_CELLS = 1024, 64
_DRAW_GROUP_SIZE, _WIDE_DESIGN_THRESHOLD = 10, 32
_DEFAULT_SAMPLE_COUNT, _SMOOTH_DRAW_COUNT = 32, 4
_LOW_GENE_COUNT = 1_000


def check_sample_count(n_samples: int | None, *, argument: str = "n_samples") -> None:
    """Raise a `ValueError` that names `argument` if `n_samples` is less than 1."""
    if n_samples is not None and n_samples < 1:
        raise ValueError(f"`{argument}` must be at least 1, got {n_samples}.")


Quantity = Callable[[PosteriorSamples], Sequence[Tensor]]
Head = Literal["latent", "protein", "rna"]


@dataclass
class Posterior:
    """The posterior of the cells in `rows`. Every query reduces :meth:`iterate_samples`."""

    module: TotalVIModule
    data: CellData
    rows: NDArray[np.intp]
    batch_size: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise ValueError(f"`batch_size` must be at least 1, got {self.batch_size}.")

    @property
    def names(self) -> pd.Index:
        """The names of the cells."""
        return self.data.names[self.rows]

    @cached_property
    def _stream_states(self) -> NDArray[np.uint64]:
        return compute_stream_states(self.names, self.seed)

    @cached_property
    def _absent_gene_mask(self) -> Tensor | None:
        schema = self.data.schema
        if not any(schema.absent_genes):
            return None
        return torch.from_numpy(convert_indices_to_mask(schema.absent_genes, len(schema.genes))).to(
            self.module.device
        )

    def convert_to_float64(self) -> "Posterior":
        """Return the posterior of a float64 copy of the module.

        Rounding in float32 depends on which cells share a chunk, and could change a sampled count.
        """
        module = copy.deepcopy(self.module)
        return replace(
            self, module=(module.cpu() if module.device.type == "mps" else module).double()
        )

    def _load_minibatch(self, rows: NDArray[np.intp]) -> Minibatch:
        arrays = self.data.read_rows(rows)
        if self.module.log_dispersion.dtype == torch.float64:
            field_names = ("rna", "protein", "continuous")
            arrays = arrays._replace(
                **{name: getattr(arrays, name).astype(float) for name in field_names}
            )
        return to_minibatch(arrays, self.module.device)

    def get_mean_draw_count(
        self, n_samples: int | None, widest_head: Head, *, given_counts: bool = False
    ) -> int:
        """Return the quasi-random draw count that is more accurate than `n_samples` i.i.d. draws.

        Gene frequencies vary smoothly over a cell's posterior, which is wide only if there are few
        genes. Proteins can switch between mixture components, unless `given_counts` is true.
        """
        factor = 2 if self.module.dimensions.n_genes < _LOW_GENE_COUNT else 1
        if n_samples is None and (widest_head == "rna" or given_counts):
            return factor * _SMOOTH_DRAW_COUNT
        n_samples = n_samples or _DEFAULT_SAMPLE_COUNT
        if widest_head == "rna":
            return factor * max(8, n_samples // 3)
        if given_counts:
            return max(16, n_samples // 2)
        return n_samples if widest_head == "latent" else max(40, 5 * n_samples // 4)

    def _compute_chunk_shape(
        self, n_draws: int, *, shared_noise: bool, widest_head: Head, all_draws_per_chunk: bool
    ) -> tuple[int, int]:
        """Return the number of cells and the maximum number of draws in a chunk."""
        dimensions, n_latent = self.module.dimensions, self.module.config.n_latent
        width = n_latent if widest_head == "latent" else max(4 * dimensions.n_proteins, 256)
        width = max(width, dimensions.n_genes) if widest_head == "rna" else width
        # The draws of a chunk reuse the decoder's terms for each cell's batch and covariates.
        should_group_draws = widest_head == "protein" or (
            shared_noise
            and widest_head == "rna"
            and dimensions.design_width >= _WIDE_DESIGN_THRESHOLD
        )
        draw_group_size = min(n_draws, _DRAW_GROUP_SIZE) if should_group_draws else 1
        min_cells = _MIN_CHUNK_CELLS // 2 if draw_group_size > 1 else _MIN_CHUNK_CELLS
        cell_limits = [
            max(min_cells, _CHUNK_VALUE_COUNT // (draw_group_size * width)),
            self.batch_size or _MAX_CHUNK_CELLS,
        ]
        if all_draws_per_chunk:
            cell_limits.append(_MAX_NOISE_VALUES // (n_draws * width))
        if not shared_noise:
            cell_limits.append(
                _MAX_NOISE_VALUES // (n_draws * (n_latent + 1 + dimensions.n_proteins))
            )
        n_cells = max(1, min(*cell_limits, _MAX_CHUNK_CELLS, len(self.rows)))
        max_draws = (
            n_draws + 1
            if all_draws_per_chunk
            else max(draw_group_size, _CHUNK_VALUE_COUNT // (n_cells * width))
        )
        return n_cells, max_draws

    def iterate_samples(
        self,
        n_draws: int,
        *,
        shared_noise: bool,
        widest_head: Head,
        all_draws_per_chunk: bool = False,
    ) -> Iterator[tuple[slice, slice, PosteriorSamples]]:
        """Yield the draws in chunks, each with the slices of draws and of cells that it covers.

        With `shared_noise`, all cells get the same quasi-random noise, for means, and `n_draws` is
        rounded up to an even number. Otherwise the noise is independent. `widest_head` is the
        widest decoder head that will be evaluated, which sets the chunk size. With
        `all_draws_per_chunk`, a chunk has all the draws of its cells.
        """
        check_sample_count(n_draws)
        module = self.module.eval()
        noise_widths = [module.config.n_latent, 1, module.dimensions.n_proteins]
        n_cells, draws_per_chunk = self._compute_chunk_shape(
            n_draws,
            shared_noise=shared_noise,
            widest_head=widest_head,
            all_draws_per_chunk=all_draws_per_chunk,
        )
        if shared_noise:
            generators, noise = (
                [],
                generate_shared_noise(n_draws, noise_widths[0], self.seed)[:, None],
            )
            noise = torch.nn.functional.pad(noise, (0, sum(noise_widths[1:]))).to(
                module.log_dispersion
            )
        for first_cell in range(0, len(self.rows), n_cells):
            rows = self.rows[first_cell : first_cell + n_cells]
            minibatch = self._load_minibatch(rows)
            encoded = module.inference(minibatch)
            if not shared_noise:
                generators = create_generators(
                    self._stream_states[first_cell : first_cell + n_cells]
                )
                cell_noise = [
                    generator.standard_normal((n_draws, sum(noise_widths)), np.float32)
                    for generator in generators
                ]
                noise = torch.from_numpy(np.stack(cell_noise, axis=1)).to(module.log_dispersion)
            encoded_by_mask: dict[bytes, EncoderOutput] = {}
            for first_draw in range(0, len(noise), draws_per_chunk):
                noise_chunk = noise[first_draw : first_draw + draws_per_chunk]
                yield (
                    slice(first_draw, first_draw + len(noise_chunk)),
                    slice(first_cell, first_cell + len(rows)),
                    PosteriorSamples(
                        module,
                        minibatch,
                        encoded,
                        Noise(*noise_chunk.split(noise_widths, dim=-1)),
                        generators,
                        self._absent_gene_mask,
                        encoded_by_mask,
                    ),
                )

    def _allocate_results(
        self, leading_shape: tuple[int, ...], values: Sequence[Tensor]
    ) -> list[Tensor]:
        shapes = [(*leading_shape, len(self.rows), value.shape[-1]) for value in values]
        check_memory(sum(int(np.prod(shape)) for shape in shapes))
        return [torch.from_numpy(np.zeros(shape, np.float32)) for shape in shapes]

    @torch.inference_mode()
    def compute_mean(
        self, quantity: Quantity, n_draws: int, *, widest_head: Head, shared_noise: bool = True
    ) -> list[NDArray[np.float32]]:
        """Return the posterior mean of each tensor of `quantity`, as cells x features."""
        means: list[Tensor] = []
        draw_count = n_draws + n_draws % 2 if shared_noise else n_draws
        for draw_slice, cell_slice, samples in self.iterate_samples(
            n_draws, shared_noise=shared_noise, widest_head=widest_head
        ):
            values = quantity(samples)
            means = means or self._allocate_results((), values)
            if not draw_slice.start:  # Views of `means` on the CPU, otherwise device buffers.
                totals = [
                    mean[cell_slice] if value.is_cpu else value.new_zeros(mean[cell_slice].shape)
                    for mean, value in zip(means, values, strict=True)
                ]
            for mean, total, value in zip(means, totals, values, strict=True):
                total.add_(value[0] if len(value) == 1 else value.sum(0))
                if draw_slice.stop == draw_count:
                    mean[cell_slice] = total.div_(draw_count)
        return [mean.numpy() for mean in means]

    @torch.inference_mode()
    def draw_samples(
        self, quantity: Quantity, n_draws: int, *, widest_head: Head
    ) -> list[NDArray[np.float32]]:
        """Return independent draws of each tensor of `quantity`, as draws x cells x features."""
        # Check memory and allocate first: generating the noise takes time linear in `n_draws`.
        *_, first_chunk = next(
            replace(self, rows=self.rows[:1]).iterate_samples(
                1, shared_noise=False, widest_head=widest_head
            )
        )
        results = self._allocate_results((n_draws,), quantity(first_chunk))
        # With all draws in one chunk, a cell's stream is read in the same order in any subset.
        for draw_slice, cell_slice, samples in self.iterate_samples(
            n_draws, shared_noise=False, widest_head=widest_head, all_draws_per_chunk=True
        ):
            for result, value in zip(results, quantity(samples), strict=True):
                result[draw_slice, cell_slice] = value.cpu()
        return [result.numpy() for result in results]
