"""The steps of `totalvi run`, from the input files to the output directory."""

import ctypes
import gc
import json
import logging
import platform
import shutil
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

import totalvi as tv
from totalvi._utils.files import replace_files, write_atomically
from totalvi._utils.hdf5 import write_hdf5
from totalvi._utils.names import check_choice
from totalvi.cli._analysis import run_analyses
from totalvi.cli._batches import assign_batches, get_primary_modality, has_complete_samples
from totalvi.cli._metadata import join_metadata
from totalvi.cli._study import check_design
from totalvi.cli._work_directory import MODEL_DIRECTORY_PREFIX, WorkDirectory
from totalvi.data import Container, keys
from totalvi.data.matrix import is_in_memory
from totalvi.data.setup import has_column, is_on_disk, read_obs_column
from totalvi.io._sample_sheet import check_numeric_column, read_sample_sheet
from totalvi.io._source import open_source
from totalvi.model.persistence._saved_data import find_obsolete_data
from totalvi.model.persistence._stored_records import MODULE_CONFIG_FORMAT

logger = logging.getLogger(__name__)

_LIBRARIES = ["totalvi", "torch", "scvi-tools", "scanpy", "anndata", "mudata", "numpy", "pandas"]
_MIN_CELLS = 20
_MIN_CHECKPOINT_CELLS = 5_000  # A smaller fit is short, and checkpoints would only slow it.
_MAX_IN_MEMORY_VALUES = 2**25


def _count_stored_values(mdata: MuData) -> int:
    """Return the number of values in `X` and the layers of an in-memory `mdata`."""
    return sum(
        int(matrix.nnz if sparse.issparse(matrix) else matrix.size)
        for adata in mdata.mod.values()
        for matrix in adata.layers.values()
        if matrix is not None
    )


def _release_memory() -> None:
    """Free unreachable MuData objects, which have reference cycles, and trim glibc's heap."""
    gc.collect()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


class Pipeline:
    """The steps and the state of one invocation of the command."""

    def __init__(
        self,
        arguments: Namespace,
        filter_thresholds: dict[str, Any],
        input_paths: list[Path],
        outputs: dict[str, Path],
        work_directory: WorkDirectory,
    ) -> None:
        self.work_directory = work_directory
        self.arguments, self.filter_thresholds = arguments, filter_thresholds
        self.input_paths, self.outputs = input_paths, outputs
        self.start_time = time.perf_counter()
        self.model_directory: Path | None = None
        """The directory that holds the fitted model, once it is saved."""

    def _log_step(self, step: str) -> None:
        logger.info("[%3.0f s] %s", time.perf_counter() - self.start_time, step)

    def _read_sample(self, path: Path, protein: Path | None) -> MuData:
        self._log_step(f"Reading {path}")
        mdata = tv.io.read(path, protein=None if str(protein) == "-" else protein)
        for name, layer in (("rna", "rna_layer"), ("prot", "protein_layer")):
            if (layer := getattr(self.arguments, layer)) and name in mdata.mod:
                if len(self.arguments.inputs) > 1 and not any(mdata[name].layers):
                    continue  # An unprocessed input has no layers; its counts are in X.
                check_choice(layer, mdata[name].layers, description=f"layer of {path}")
                mdata[name].X = None  # Otherwise the counts are cast to the type of the old X.
                mdata[name].X = mdata[name].layers[layer]
        return mdata

    def _filter_cells(self, mdata: MuData, batch_key: str | None) -> None:
        arguments = self.arguments
        tv.pp.filter_cells(
            mdata,
            batch_key=batch_key if batch_key and has_column(mdata, batch_key) else None,
            remove_doublets=arguments.remove_doublets,
            seed=arguments.seed,
            **self.filter_thresholds,
        )
        has_hashtags = keys.HASHTAGS in mdata.mod or arguments.demultiplex
        if arguments.demultiplex is not None and (has_hashtags or len(arguments.inputs) == 1):
            n_before = mdata.n_obs
            tv.pp.demultiplex(mdata, arguments.demultiplex or None, remove=True)
            row = ["no hashtag, or several", "", n_before - mdata.n_obs, mdata.n_obs]
            mdata.uns[keys.FILTERED].loc["hashtag"] = row
        elif arguments.demultiplex is not None:
            logger.warning("The input has no hashtags, so --demultiplex removes no cells.")
        elif has_hashtags:
            logger.warning("The input has hashtags. Pass --demultiplex to use them.")

    def _prepare_sample(self, index: int, name: str, sheet: pd.DataFrame | None) -> MuData:
        """Read and filter input `index`, and assign its metadata and batches."""
        arguments, batch_key = self.arguments, self.arguments.batch_key
        if arguments.command == "demo":
            self._log_step(f"Simulating {arguments.cells:,} cells")
            mdata = tv.datasets.simulate(arguments.cells, seed=arguments.seed)
        else:
            protein = arguments.protein[index] if arguments.protein else None
            mdata = self._read_sample(arguments.inputs[index], protein)
        input_name = name if len(arguments.inputs) > 1 else None
        # Libraries are filtered separately. Sample tags, which leave some barcodes without a
        # sample, share one library.
        has_libraries = has_complete_samples(mdata)
        if has_libraries:
            assign_batches(mdata, input_name, batch_key)
        self._filter_cells(mdata, batch_key or keys.BATCH)
        if sheet is not None:
            join_metadata(mdata, name, sheet)
        if not has_libraries:
            assign_batches(mdata, input_name, batch_key)
        return mdata

    def _open_work_file(self, file_name: str) -> Any:
        return open_source(self.work_directory.prepare_path(file_name), backed=True).content

    def _move_to_disk(self, container: Container, file_name: str) -> Any:
        """Write `container` to the work directory, and return it backed."""
        with write_atomically(self.work_directory.prepare_path(file_name)) as temporary_path:
            write_hdf5(temporary_path, container)
        return self._open_work_file(file_name)

    def _load_samples(self) -> dict[str, MuData]:
        """Return the filtered samples: all backed if they exceed `_MAX_IN_MEMORY_VALUES`."""
        arguments, sheet = self.arguments, None
        if arguments.metadata is not None:
            columns = [arguments.condition_key, arguments.donor_key, arguments.groupby]
            sheet = read_sample_sheet(arguments.metadata, [name for name in columns if name])
            terms = [arguments.condition_key, *(arguments.covariate_keys or ())]
            for _, column in sheet.filter(items=terms).items():
                check_numeric_column(column)
        names = ["demo"] if arguments.command == "demo" else arguments.names
        file_names = {name: f"sample{index}.h5mu" for index, name in enumerate(names)}
        # A single input keeps `raw` and its graphs, which a backed object lacks, and `tl.impute`
        # cannot add a reference's proteins to a backed object.
        supports_disk = len(names) > 1 and arguments.reference is None
        samples: dict[str, MuData] = {}
        value_count, is_large = 0, False
        for index, name in enumerate(names):
            if self.work_directory.has_file(file_names[name]):
                self._log_step(f"Reusing the filtered cells of {arguments.inputs[index]}")
                samples[name], is_large = self._open_work_file(file_names[name]), True
                continue
            samples[name] = self._prepare_sample(index, name, sheet)
            value_count += _count_stored_values(samples[name])
            is_large |= supports_disk and value_count > _MAX_IN_MEMORY_VALUES
            if is_large:
                for key in [key for key, sample in samples.items() if not is_on_disk(sample)]:
                    samples[key] = self._move_to_disk(samples[key], file_names[key])
                _release_memory()
        has_proteins = any(keys.PROTEIN in sample.mod for sample in samples.values())
        if not has_proteins and arguments.reference is None:
            raise ValueError("No INPUT has antibody counts. Pass their file with --protein.")
        return samples

    def _concatenate_samples(self, samples: dict[str, MuData]) -> tuple[MuData, str | None, Any]:
        """Return the concatenated `samples`, their batch key, and any empty droplets."""
        protein_samples = [sample for sample in samples.values() if keys.PROTEIN in sample.mod]
        if protein_samples:
            annotations = tv.pp.annotate_antibodies(protein_samples, inplace=False)
            spellings_differ = annotations["antibody"].nunique() < annotations.index.unique(1).size
            rename = spellings_differ and self.arguments.reference is None
            tv.pp.annotate_antibodies(protein_samples, rename=rename)
        first_sample, *other_samples = samples.values()
        path = self.work_directory.prepare_path("joined.h5mu") if is_on_disk(first_sample) else None
        mdata = tv.io.concat(samples, path=path, overwrite=True) if other_samples else first_sample
        batch_key = self.arguments.batch_key or (
            keys.BATCH if has_column(mdata, keys.BATCH) else None
        )
        if not other_samples:
            return mdata, batch_key, mdata.uns.get(keys.EMPTY_DROPLETS)
        filter_tables = {name: sample.uns[keys.FILTERED] for name, sample in samples.items()}
        table = pd.concat(filter_tables, names=["sample", None]).reset_index("sample")
        mdata.uns[keys.FILTERED] = table.reset_index(drop=True)
        sample_by_cell = pd.Series(list(samples)).repeat(
            [get_primary_modality(sample).n_obs for sample in samples.values()]
        )
        batch = read_obs_column(mdata, str(batch_key), mdata[keys.PROTEIN].obs_names).to_numpy()
        majority_sample = sample_by_cell.groupby(batch).agg(lambda names: names.mode().iloc[0])
        droplets = {
            batch_name: samples[name].uns.get(keys.EMPTY_DROPLETS)
            for batch_name, name in majority_sample.items()
        }
        droplets = {name: adata for name, adata in droplets.items() if adata is not None}
        return mdata, batch_key, droplets or None

    def _write_settings(self, path: Path, batch_key: str | None, model: "tv.TOTALVI") -> None:
        settings = {
            "arguments": vars(self.arguments),
            "batch_key": batch_key,
            "model": MODULE_CONFIG_FORMAT.encode(model.module.config),
            "versions": {"python": platform.python_version()}
            | {name: version(name) for name in _LIBRARIES},
        }
        path.write_text(json.dumps(settings, indent=2, default=str) + "\n", encoding="utf-8")

    def _save_to_new_directory(self, model: "tv.TOTALVI", parent: Path | None) -> None:
        directory = Path(tempfile.mkdtemp(prefix=MODEL_DIRECTORY_PREFIX, dir=parent))
        try:
            model.save(directory)
        except BaseException:
            shutil.rmtree(directory)
            raise
        self.model_directory = directory

    def _save_model(self, model: "tv.TOTALVI") -> None:
        """Save `model` before any later step can fail, without replacing an existing result."""
        model_path, resumed_path = self.outputs["model"], self.work_directory.find_model()
        try:
            if resumed_path is not None:
                model.save(resumed_path.parent, overwrite=True)
                is_final_path = resumed_path == model_path.resolve()
                self.model_directory = (model_path if is_final_path else resumed_path).parent
            elif any(path.exists() for path in self.outputs.values()):
                self._save_to_new_directory(model, self.arguments.out)
            else:
                model.save(model_path.parent)
                self.model_directory = model_path.parent
        except OSError:
            with suppress(OSError):  # TMPDIR may be on another file system.
                self._save_to_new_directory(model, None)
            raise
        assert self.model_directory is not None
        self.work_directory.record_model(self.model_directory / model_path.name)

    def fit_model(self) -> tuple["tv.TOTALVI", MuData, str | None]:
        """Read, filter, fit and save. Return the model, the data and the batch key."""
        arguments = self.arguments
        reference = arguments.reference and tv.TOTALVI.load(arguments.reference, adata=False)
        mdata, batch_key, droplets = self._concatenate_samples(self._load_samples())
        if is_on_disk(mdata):
            _release_memory()
        if mdata.n_obs < _MIN_CELLS:
            raise ValueError(
                f"Only {mdata.n_obs} cells remain; at least {_MIN_CELLS} are required."
            )
        check_design(arguments, mdata, batch_key)
        options = {
            "batch_key": batch_key,
            "max_epochs": arguments.max_epochs,
            "accelerator": arguments.accelerator,
            "seed": arguments.seed,
            "enable_progress_bar": not arguments.quiet,
        }
        if mdata.n_obs >= _MIN_CHECKPOINT_CELLS:
            options["checkpoint"] = self.work_directory.prepare_path("fit.ckpt")
        self._log_step("Fitting" + (f", with the batches in {batch_key!r}" if batch_key else ""))
        if reference is not None:
            has_calibration = reference.module.protein_decoder.calibration is not None
            ambient = droplets if has_calibration else None
            model = tv.tl.map_query(reference, mdata, ambient=ambient, **options)
        else:
            if keys.RNA in mdata.mod:
                tv.pp.select_genes(mdata, arguments.n_top_genes, batch_key=batch_key)
            model = tv.tl.fit(mdata, ambient=droplets, labels_key=arguments.labels_key, **options)
        if model.stopped_early:
            raise KeyboardInterrupt
        self._save_model(model)
        return model, mdata, batch_key

    def write_results(self, model: "tv.TOTALVI", mdata: MuData, batch_key: str | None) -> None:
        """Write all results to temporary files, and then replace the earlier results."""
        assert self.model_directory is not None
        model_path, model_directory = self.outputs["model"], self.model_directory
        has_earlier_results = model_directory != model_path.parent
        paths = [path for path in self.outputs.values() if path != model_path]
        if has_earlier_results:
            paths += find_obsolete_data(model_path, self.input_paths)
        with replace_files([*paths, model_path]) as temporary_paths:
            outputs = {name: temporary_paths[path] for name, path in self.outputs.items()}
            directories = {path.parent for path in outputs.values()}
            self.work_directory.record_temporary_directories(directories)
            shutil.copyfile(model_directory / model_path.name, outputs["model"])
            self._write_settings(outputs["settings"], batch_key, model)
            run_analyses(
                self.arguments,
                model,
                mdata,
                outputs,
                log_step=self._log_step,
                offload_layers=self._offload_protein_layers,
            )
        self.model_directory = model_path.parent
        if has_earlier_results:
            shutil.rmtree(model_directory)
        self.work_directory.remove()
        self._log_step(f"Done. Open {self.outputs['report']}")

    def _offload_protein_layers(self, mdata: MuData, file_name: str) -> None:
        """Move the in-memory protein layers of a backed `mdata` to the work directory."""
        if is_on_disk(mdata):
            layers = mdata[keys.PROTEIN].layers
            arrays = {key: values for key, values in layers.items() if key and is_in_memory(values)}
            backed = self._move_to_disk(AnnData(layers=arrays), file_name)
            layers.update({key: backed.layers[key] for key in arrays})
