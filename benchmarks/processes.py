"""Fit `pbmc10k` in one process and in two, under Lightning's DDP, and score the held-out cells."""

import torch
from common import fit_totalvi, load_dataset, print_row, time_call

data = load_dataset("pbmc10k")
torch.set_num_threads(1)
# `devices=2` runs first, since the second process runs this script too.
for devices in (2, 1):
    seconds, model = time_call(fit_totalvi, data, 0, accelerator="cpu", devices=devices)
    if torch.distributed.is_initialized():
        is_rank_zero = torch.distributed.get_rank() == 0
        torch.distributed.destroy_process_group()
        if not is_rank_zero:
            break
    print_row(
        f"{devices}: seconds, held-out negative ELBO", seconds, -float(model.get_elbo(data.test))
    )
