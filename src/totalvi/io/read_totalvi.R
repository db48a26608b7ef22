# Readers of a directory written by totalvi.io.export_for_r.
#
#   object <- read_seurat("DIRECTORY")   # requires SeuratObject
#   sce <- read_sce("DIRECTORY")         # requires SingleCellExperiment

read_totalvi_table <- function(directory, file, class = "character") {
  utils::read.csv(
    file.path(directory, file),
    colClasses = class, na.strings = "", check.names = FALSE, encoding = "UTF-8",
    blank.lines.skip = FALSE
  )
}

read_totalvi_metadata <- function(directory) {
  table <- read_totalvi_table(directory, "cells.csv.gz")
  metadata <- table[-1]
  rownames(metadata) <- table[[1]]
  columns <- read_totalvi_table(directory, "columns.csv.gz")
  for (rows in split(columns, columns$column)) {
    values <- metadata[[rows$column[1]]]
    metadata[[rows$column[1]]] <- switch(rows$class[1],
      factor = factor(values, rows$level),
      numeric = as.numeric(values),
      logical = as.logical(values),
      values
    )
  }
  metadata
}

# Returns the metadata, and lists of features x cells and of cells x dimensions matrices.
read_totalvi <- function(directory) {
  metadata <- read_totalvi_metadata(directory)
  index <- read_totalvi_table(directory, "matrices.csv.gz")
  matrices <- lapply(stats::setNames(index$file, index$name), function(file) {
    values <- as.matrix(read_totalvi_table(directory, file, "numeric"))
    rownames(values) <- rownames(metadata)
    values
  })
  assays <- lapply(matrices[index$kind == "protein"], t)
  genes <- read_totalvi_table(directory, "genes.csv.gz")$gene
  if (length(genes)) {
    rna <- Matrix::readMM(file.path(directory, "rna_counts.mtx.gz"))
    dimnames(rna) <- list(genes, rownames(metadata))
    assays <- c(list(RNA = methods::as(rna, "CsparseMatrix")), assays)
  }
  list(metadata = metadata, assays = assays, embeddings = matrices[index$kind == "embedding"])
}

# Assays: RNA and ADT with counts, and one for each layer. Seurat replaces "_" and "|" in names.
read_seurat <- function(directory) {
  data <- read_totalvi(directory)
  main <- names(data$assays)[1]
  object <- SeuratObject::CreateSeuratObject(data$assays[[1]], assay = main, meta.data = data$metadata)
  for (name in names(data$assays)[-1]) {
    object[[name]] <- if (name == "ADT") {
      SeuratObject::CreateAssayObject(counts = data$assays[[name]], min.cells = -1, min.features = -1)
    } else {
      SeuratObject::CreateAssayObject(data = data$assays[[name]])
    }
  }
  for (name in names(data$embeddings)) {
    values <- data$embeddings[[name]]
    key <- paste0(gsub("[^[:alnum:]]", "", name), "_")
    colnames(values) <- paste0(key, seq_len(ncol(values)))
    object[[make.names(name)]] <- SeuratObject::CreateDimReducObject(values, key = key, assay = main)
  }
  object
}

# The proteins are the alternative experiment "ADT", with the counts and the layers as its assays.
read_sce <- function(directory) {
  data <- read_totalvi(directory)
  create_experiment <- SingleCellExperiment::SingleCellExperiment
  proteins <- data$assays[names(data$assays) != "RNA"]
  names(proteins)[names(proteins) == "ADT"] <- "counts"
  # A layer may have proteins that were imputed and never measured.
  features <- unique(unlist(lapply(proteins, rownames)))
  proteins <- lapply(proteins, function(values) {
    `rownames<-`(values[match(features, rownames(values)), , drop = FALSE], features)
  })
  has_rna <- "RNA" %in% names(data$assays)
  create_experiment(
    if (has_rna) list(counts = data$assays$RNA) else proteins,
    colData = S4Vectors::DataFrame(data$metadata, check.names = FALSE),
    reducedDims = data$embeddings,
    altExps = if (has_rna && length(proteins)) list(ADT = create_experiment(proteins)) else list()
  )
}
