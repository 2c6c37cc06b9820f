# Writes pls.json, the answers of the pls package for test_pls.py: Rscript make_pls.R
library(pls)

# The same numbers as `problem` in test_pls.py.
problem <- function(n, p) {
  X <- outer(1:n, 1:p, function(i, j) j * (sin(i * i * j / 7 + j) + cos(i)) + j %% 3)
  list(X = X, y = X[, 1] - X[, 3] / 2 + sin((1:n)^2))
}

answers <- function(n, p, scale, center, count) {
  data <- problem(n, p)
  fit <- plsr(y ~ X, count, data = data, scale = scale, center = center, method = "oscorespls",
              validation = "CV", segments = split(1:n, (0:(n - 1)) %% 5))
  coef <- coef(fit, 1:count, intercept = TRUE)[, 1, ]
  if (scale) coef[-1, ] <- coef[-1, ] / fit$scale
  list(n = n, p = p, standardize = scale, intercept = center, coef = unname(t(coef)),
       explained = unname(cumsum(explvar(fit))) / 100, cv = c(fit$validation$PRESS) / n)
}

cases <- list(answers(40, 6, TRUE, TRUE, 6), answers(40, 6, FALSE, TRUE, 6),
              answers(40, 6, FALSE, FALSE, 6), answers(15, 24, TRUE, TRUE, 5))
jsonlite::write_json(cases, "pls.json", digits = I(15), auto_unbox = TRUE)
