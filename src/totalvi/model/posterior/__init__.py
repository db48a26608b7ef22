"""The posterior sampler. Every query is a reduction over its samples."""
