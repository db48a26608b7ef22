"""Saving and loading."""

import logging
import os
from pathlib import Path
from typing import Any, Literal, Self

import anndata
import mudata
from scvi.data import AnnDataManager

from totalvi._utils.files import check_not_input, replace_files
from totalvi._utils.hdf5 import write_hdf5
from totalvi._utils.input_paths import find_input_paths
from totalvi._utils.names import format_names
from totalvi._utils.warning_filters import MUDATA_WARNING_PATTERN, suppress_warnings
from totalvi.data import Container
from totalvi.data.setup import is_on_disk
from totalvi.model._base import ModelBase
from totalvi.model.persistence import _file_format
from totalvi.model.persistence._saved_data import (
    compute_file_digest,
    find_obsolete_data,
    get_data_path,
)
from totalvi.model.persistence._serialization import decode_state, encode_state
from totalvi.model.persistence._stored_records import SETUP_FORMAT
from totalvi.model.scvi_interface._arguments import accept_scvi_arguments
from totalvi.model.scvi_interface._manager import get_setup_arguments
from totalvi.train._devices import resolve_device

logger = logging.getLogger(__name__)


class SavingMixin(ModelBase):
    """`save` and `load`."""

    @accept_scvi_arguments
    def save(
        self,
        dir_path: str | os.PathLike[str],
        prefix: str | None = None,
        overwrite: bool = False,
        *,
        save_anndata: bool = False,
        **anndata_write_kwargs: Any,
    ) -> None:
        """Write the model to ``dir_path/{prefix}model.npz``. A failure preserves existing files.

        The file holds the weights, the setup, the history, and the names of features, batches and
        covariate levels, such as donor IDs. It holds no counts or barcodes. After a fit in several
        processes, only the first one writes.

        Parameters
        ----------
        dir_path
            The directory, which is created if necessary.
        prefix
            A prefix of the file names, to keep several models in one directory.
        overwrite
            Replace an existing model, and delete the data that was saved with it. An
            input file, or a data file that `save` did not write, is never replaced or deleted.
        save_anndata
            Also write `model.adata` beside it, for `load` to use.
        **anndata_write_kwargs
            Options of :meth:`anndata.AnnData.write_h5ad`, such as `compression`.

        Examples
        --------
        >>> model.save("my_model")
        """
        if not self._is_first_process:
            return
        path = _file_format.get_model_path(Path(dir_path).expanduser(), prefix)
        data_path = get_data_path(path, is_mudata=self.setup.rna_modality is not None)
        output_paths = [data_path, path] if save_anndata else [path]
        if save_anndata:
            if is_on_disk(self.adata):
                raise ValueError(
                    "`save_anndata=True` is not supported for data that is on disk already. "
                    "Pass `save_anndata=False`."
                )
            self._get_cells()
            self._read_cells(self.adata)  # Raise the validation errors of `load` before writing.
        input_paths = find_input_paths(self.adata)
        for output_path in output_paths:
            check_not_input(output_path, input_paths, argument="`dir_path` or `prefix`")
        if path.exists() and not overwrite:
            raise ValueError(
                f"{path} already exists. Pass `overwrite=True`, or choose another `dir_path`."
            )
        obsolete_paths = find_obsolete_data(path, input_paths)
        if save_anndata and data_path.exists() and data_path not in obsolete_paths:
            raise ValueError(
                f"{data_path} already exists, and is not the data that was saved with {path.name}. "
                "Move it, or choose another `dir_path` or `prefix`."
            )
        if self.attachments:
            logger.warning(
                "%s will not be saved; serialize these attributes with joblib.",
                format_names(self.attachments),
            )
        header, arrays = encode_state(self._get_state())
        header["with_data"] = save_anndata
        with replace_files([*obsolete_paths, *output_paths]) as temporary_paths:
            if save_anndata:
                try:
                    write_hdf5(temporary_paths[data_path], self.adata, **anndata_write_kwargs)
                except Exception as error:
                    error.add_note("Nothing was saved. `save_anndata=False` saves the model alone.")
                    raise
                header["data_digest"] = compute_file_digest(temporary_paths[data_path])
            _file_format.write_model_file(temporary_paths[path], header, arrays)
        for deleted_path in set(obsolete_paths) - set(output_paths):
            logger.warning("Deleted %s, the data of the replaced model.", deleted_path)

    @classmethod
    @accept_scvi_arguments
    def load(
        cls,
        dir_path: str | os.PathLike[str],
        adata: Container | Literal[False] | None = None,
        *,
        accelerator: str = "auto",
        device: int | str = "auto",
        prefix: str | None = None,
    ) -> Self:
        """Load a saved model. No code in the file is executed.

        Parameters
        ----------
        dir_path, prefix
            As given to :meth:`save`.
        adata
            The default data for queries. Genes, proteins and batches are matched by name,
            in any order, and extra ones are ignored. By default the data saved with the model, if
            any; `False` skips that.
        accelerator, device
            The accelerator and device to move the model to.

        Returns
        -------
        The model, attached to the data if there is any.

        Examples
        --------
        >>> model.save("my_model")
        >>> loaded = tv.TOTALVI.load("my_model", mdata)
        """
        directory = Path(dir_path).expanduser()
        header, arrays = _file_format.read_model_file(directory, prefix)
        state = decode_state(header, arrays)
        state.module.to(resolve_device(accelerator, device))
        if adata is None and header["with_data"]:
            data_path = get_data_path(
                directory
                if directory.is_file()
                else _file_format.get_model_path(directory, prefix),
                is_mudata=state.setup.rna_modality is not None,
            )
            if not data_path.exists():
                raise FileNotFoundError(
                    f"{data_path} was saved with the model but no longer exists. Pass `adata`, or "
                    "`adata=False`."
                )
            with suppress_warnings(MUDATA_WARNING_PATTERN):
                adata = (
                    anndata.read_h5ad(data_path)
                    if data_path.suffix == ".h5ad"
                    else mudata.read_h5mu(data_path)
                )
        model = cls._create_from_state(state)
        if adata is not None and adata is not False:
            model.adata = adata
        return model

    @staticmethod
    def load_registry(
        dir_path: str | os.PathLike[str], prefix: str | None = None
    ) -> dict[str, Any]:
        """Return a saved model's setup arguments. The inherited method would unpickle."""
        header, _ = _file_format.read_model_file(Path(dir_path).expanduser(), prefix)
        return {
            "model_name": "TOTALVI",
            "setup_args": get_setup_arguments(SETUP_FORMAT.decode(header["layout"])),
        }

    @staticmethod
    def view_setup_args(dir_path: str | os.PathLike[str], prefix: str | None = None) -> None:
        """Print a saved model's setup arguments."""
        AnnDataManager.view_setup_method_args(SavingMixin.load_registry(dir_path, prefix))
