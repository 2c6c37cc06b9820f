# Times glmnet on the problem that penalised.py wrote: the path, and those of any folds.
suppressMessages({
  library(glmnet)
  library(parallel)
})
arguments <- commandArgs(TRUE)
path <- function(name) file.path(arguments[1], name)
read <- function(name) readBin(path(name), "double", file.size(path(name)) / 8)
shape <- read("shape")
y <- read("y")
lambda <- read("lam")
fold <- read("fold")
X <- if (file.exists(path("X"))) {
  matrix(read("X"), shape[1])
} else {
  sparseMatrix(i = read("indices") + 1, p = read("indptr"), x = read("data"), dims = shape[1:2])
}

fit <- function(X, y) {
  glmnet(X, y, arguments[2], lambda = lambda, standardize = FALSE, thresh = as.numeric(arguments[3]))
}
task <- function(k) {
  if (k < 0) return(coef(fit(X, y)))
  # The predictions stand for the held-out deviance, which would take a little longer.
  sum(predict(fit(X[fold != k, ], y[fold != k]), X[fold == k, ], type = "response"))
}
run <- function() mclapply(seq_len(shape[3] + 1) - 2, task, mc.cores = 2)[[1]]

invisible(predict(fit(X[1:1000, 1:20], y[1:1000]), X[1:9, 1:20]))
seconds <- system.time(found <- run())[["elapsed"]]
seconds <- min(seconds, if (seconds < 3) system.time(run())[["elapsed"]])
writeBin(as.vector(as.matrix(found)), path("coef"))
cat(seconds)
