"""The names under which results are written into users' objects."""

RNA = "rna"
PROTEIN = "prot"
LATENT = "X_totalvi"
DENOISED = "denoised"
FOREGROUND = "foreground"
HIGHLY_VARIABLE = "highly_variable"
ISOTYPE_CONTROL = "isotype_control"
