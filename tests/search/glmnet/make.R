# Writes answers.json: seeded data, and glmnet's paths and folds for it. Run it in this folder.
library(glmnet)
glmnet.control(fdev = 0, devmax = 1, epsnr = 1e-14, mxitnr = 200)
set.seed(19)

rows <- function(n, p, density = 1) {
  x <- matrix(rnorm(n * p), n) + 0.5 * rnorm(n)
  x <- x * (runif(n * p) < density)
  eta <- drop(x[, 1:3] %*% c(0.7, -0.5, 0.3))
  list(
    x = round(sweep(x, 2, runif(p, 0.5, 3), "*"), 2), weights = round(runif(n, 0.5, 2), 2),
    offset = round(rnorm(n, 0, 0.2), 2), folds = rep_len(1:3, n), factors = c(0, rep_len(1:2, p - 1)),
    gaussian = round(3 * (eta + rnorm(n)), 2), binomial = rbinom(n, 1, plogis(eta)),
    poisson = rpois(n, exp(eta)), gamma = round(rgamma(n, 3, 3 / exp(eta / 2)), 3) + 0.001
  )
}
data <- list(tall = rows(90, 5), wide = rows(30, 36), sparse = rows(60, 24, 0.3))

case <- function(shape, family, alpha, plain = TRUE, positive = FALSE, intercept = TRUE) {
  d <- data[[shape]]
  arguments <- list(
    x = d$x, y = d[[family]], family = if (family == "gamma") Gamma("log") else family,
    alpha = alpha, thresh = 1e-22, maxit = 1e8, standardize = plain, intercept = intercept,
    lower.limits = if (positive) 0 else -Inf
  )
  if (!plain) arguments <- c(arguments, d[c("weights", "offset")], list(penalty.factor = d$factors))
  grid <- do.call(glmnet, arguments)$lambda
  lambda <- if (alpha > 0) grid[1] * c(0.8, 0.4, 0.2) else c(2, 0.5, 0.1)
  cv <- do.call(cv.glmnet, c(arguments, list(lambda = lambda, foldid = d$folds)))
  list(
    shape = shape, family = family, alpha = alpha, plain = plain, positive = positive,
    intercept = intercept, grid = grid[1:2], lambda = lambda,
    coef = t(as.matrix(coef(cv$glmnet.fit))), cvm = cv$cvm, cvsd = cv$cvsd
  )
}

cases <- list(case("tall", "gamma", 0.5), case("tall", "binomial", 1, intercept = FALSE))
for (family in c("gaussian", "binomial", "poisson")) {
  for (shape in names(data)) {
    cases <- c(cases, list(
      case(shape, family, 1), case(shape, family, 0.5, plain = FALSE), case(shape, family, 0),
      case(shape, family, 1, positive = TRUE)
    ))
  }
}
answers <- list(version = format(packageVersion("glmnet")), data = data, cases = cases)
writeLines(jsonlite::toJSON(answers, digits = I(12), auto_unbox = TRUE), "answers.json")
