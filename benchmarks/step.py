"""Profile a training step on `pbmc10k` by operation, with PyTorch's profiler."""

from collections import Counter

from common import fit_totalvi, load_dataset, print_machine, print_row
from fit import StepTimer
from torch.profiler import profile

data = load_dataset("pbmc10k")
n_genes, timer = data.train["rna"].n_vars, StepTimer()
fit_totalvi(data, 0, max_epochs=8, train_size=1, callbacks=[timer])
with profile(record_shapes=True) as profiler:
    fit_totalvi(data, 0, max_epochs=8, train_size=1)

time_fractions: Counter[str] = Counter()
for event in profiler.key_averages(group_by_input_shape=True):
    has_gene_axis = any(n_genes in shape for shape in event.input_shapes if isinstance(shape, list))
    if "embedding_bag" in event.key or (has_gene_axis and event.key in ("aten::mm", "aten::addmm")):
        category = "the two gene-wide products, with their gradients"
    elif "adam" in event.key:
        category = "the optimizer"
    elif has_gene_axis and event.key.startswith("aten::"):
        category = "other gene-wide operations"
    else:
        continue
    time_fractions[category] += event.self_cpu_time_total / 1e6 / sum(timer.seconds)
print_machine()
print_row("step, ms", 1e3 * sum(timer.seconds) / len(timer.seconds))
for category, fraction in time_fractions.most_common():
    print_row(category, f"{fraction:.0%}")
