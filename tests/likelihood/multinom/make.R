# Writes rows.csv, and nnet's answers for it. Run it in this folder.
library(nnet)
set.seed(1)
n <- 150
d <- data.frame(x = round(rnorm(n), 3), z = round(runif(n, 0, 4), 3), g = sample(c("p", "q", "r"), n, TRUE))
utility <- cbind(0, d$x, 0.5 * d$z - 1, (d$g == "q") - 0.5 * d$x) - log(-log(matrix(runif(4 * n), n)))
d$y <- c("bike", "bus", "car", "walk")[max.col(utility)]
d$w <- round(runif(n, 0.5, 2), 2)
d$f <- sample(0:3, n, TRUE)
write.csv(d, "rows.csv", row.names = FALSE, quote = FALSE)

fitted <- function(formula, weights) {
  environment(formula) <- environment()
  run <- function(...) multinom(formula, d, weights = weights, Hess = TRUE, trace = FALSE,
                                reltol = 1e-16, abstol = 0, maxit = 10000, ...)
  fit <- run()
  for (again in 1:5) fit <- run(Wts = fit$wts)
  fit
}
case <- function(weights) {
  fit <- fitted(y ~ x * g + log(z), weights)
  drop <- function(larger, smaller) deviance(fitted(smaller, weights)) - deviance(fitted(larger, weights))
  list(
    coef = t(coef(fit)), se = t(summary(fit)$standard.errors), deviance = deviance(fit), aic = AIC(fit),
    null = deviance(fitted(y ~ 1, weights)), probabilities = predict(fit, d[1:4, ], "probs"),
    type2 = c(drop(y ~ x + g + log(z), y ~ g + log(z)), drop(y ~ x + g + log(z), y ~ x + log(z)),
              drop(y ~ x * g + log(z), y ~ x * g), drop(y ~ x * g + log(z), y ~ x + g + log(z)))
  )
}
jsonlite::write_json(list(plain = case(rep(1, n)), weighted = case(d$w)), "answers.json", digits = 12, auto_unbox = TRUE)
