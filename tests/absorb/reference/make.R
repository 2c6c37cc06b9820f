# Makes panel.csv, and in expected.json the answers of fixest 0.14, AER, sandwich and clubSandwich.
# Run it in this folder. It may be run once with fixest and once with the others.
set.seed(17)
n <- 900
d <- data.frame(worker = sample(170, n, TRUE), year = sample(2001:2006, n, TRUE))
d$firm <- (d$worker + sample(0:5, n, TRUE)) %% 28
d$state <- d$worker %% 13
d$sector <- sample(c("a", "b", "c"), n, TRUE)
for (name in c("x", "t", "z1", "z2", "z3", "u")) d[[name]] <- round(rnorm(n), 4)
d$w <- round(runif(n, 0.3, 3), 2)
effect <- rnorm(170)[d$worker] + rnorm(28)[d$firm + 1] + (d$year - 2003) / 4
d$x <- round(d$x + effect / 3, 4)
d$e1 <- round(d$z1 + d$z2 / 2 + d$u + rnorm(n), 4)
d$e2 <- round(d$z3 - d$z1 / 2 + d$x / 2 + d$u / 2 + rnorm(n), 4)
d$y <- round(d$x + d$e1 - d$e2 + effect + d$u * (1 + abs(d$x)), 4)
d$count <- rnbinom(n, mu = exp(0.4 * d$x + effect / 2), size = 3)
d$flag <- as.integer(d$x + effect / 2 + rlogis(n) > 0)
d$cost <- round(rgamma(n, 4, 4 / exp(0.3 * d$x + effect / 3)), 4)
write.csv(d, "panel.csv", row.names = FALSE)
out <- if (file.exists("expected.json")) jsonlite::read_json("expected.json") else list()

if (requireNamespace("fixest", quietly = TRUE)) {
  library(fixest)
  case <- function(fitter, text, cluster = NULL, weighted = FALSE, family = NULL, link = NULL) {
    f <- as.formula(text)
    w <- if (weighted) d$w
    fit <- if (fitter != "glm") {
      feols(f, d, weights = w, fixef.tol = 1e-11, fixef.iter = 1e5, notes = FALSE)
    } else {
      r_family <- get(if (family == "gamma") "Gamma" else family)(link)
      feglm(f, d, r_family, weights = w, fixef.tol = 1e-11, glm.tol = 3e-13, glm.iter = 200, notes = FALSE)
    }
    ways <- if (is.null(cluster)) "iid" else reformulate(cluster)
    adjust <- ssc(G.df = "conventional", K.adj = fitter != "glm" || !is.null(cluster) || family == "gamma")
    names <- sub("^fit_", "", sub("^sector", "sector[T.", sub("^(sector.)$", "\\1]", names(coef(fit)))))
    list(
      fitter = fitter, formula = text, cluster = as.list(cluster), weighted = weighted, family = family,
      link = link, names = I(names), coef = I(unname(coef(fit))), nobs = nobs(fit),
      se = I(unname(sqrt(diag(vcov(fit, ways, ssc = adjust))))), loglik = as.numeric(logLik(fit)),
      r2 = if (fitter == "ols") unname(r2(fit, c("r2", "ar2", "wr2")))
    )
  }
  out$fixest <- list(
    case("ols", "y ~ x + sector | worker"),
    case("ols", "y ~ x + sector | worker + firm", "worker"),
    case("ols", "y ~ x + e1 | worker + firm + year", "state", TRUE),
    case("ols", "y ~ x + e1 | worker + firm + year", "firm"),
    case("ols", "y ~ x + e1 | worker + firm + year", "sector"),
    case("ols", "y ~ x | worker + firm + year", c("state", "firm")),
    case("ols", "y ~ x | worker + firm + year", c("worker", "firm", "year")),
    case("ols", "y ~ x | worker + sector^year", "year"),
    case("ols", "y ~ x | firm[t] + year"),
    case("ols", "y ~ x | firm[t] + year", "state"),
    case("ols", "y ~ x | firm[t] + year", "firm"),
    case("iv", "y ~ x | worker + firm | e1 + e2 ~ z1 + z2 + z3"),
    case("iv", "y ~ x | worker + year | e1 ~ z1 + z2", "state", TRUE),
    case("glm", "count ~ x | worker + firm + year", family = "poisson", link = "log"),
    case("glm", "count ~ x + t | worker + firm", "state", TRUE, "poisson", "log"),
    case("glm", "flag ~ x | worker + year", family = "binomial", link = "logit"),
    case("glm", "flag ~ x | worker + year", "firm", family = "binomial", link = "probit"),
    case("glm", "cost ~ x | worker + firm", "state", family = "gamma", link = "log")
  )
}

if (requireNamespace("AER", quietly = TRUE) && requireNamespace("clubSandwich", quietly = TRUE)) {
  suppressMessages(library(AER))
  errors <- function(v) unname(sqrt(diag(as.matrix(v))))
  out$aer <- lapply(c(FALSE, TRUE), function(weighted) {
    d$w <- if (weighted) d$w else 1
    f <- y ~ x + sector + e1 + e2 | x + sector + z1 + z2 + z3
    fit <- if (weighted) ivreg(f, data = d, weights = w) else ivreg(f, data = d)
    s <- summary(fit, diagnostics = TRUE)
    hc1 <- function(object, ...) vcovHC(object, "HC1")
    cr2 <- clubSandwich::coef_test(fit, "CR2", cluster = d$state)
    list(
      weighted = weighted, coef = unname(coef(fit)), classical = errors(vcov(fit)),
      HC1 = errors(hc1(fit)), HC3 = errors(vcovHC(fit, "HC3")),
      cluster = errors(vcovCL(fit, d$state, type = "HC1")), CR2 = cr2$SE, df = cr2$df_Satt,
      DK = errors(vcovPL(fit, order.by = d$year, cluster = d$worker, lag = 1, adjust = FALSE)),
      tests = unname(s$diagnostics[, c(3, 1, 4)]), r2 = c(s$r.squared, s$adj.r.squared),
      robust_tests = unname(summary(fit, vcov. = hc1, diagnostics = TRUE)$diagnostics[, 3]),
      wald = s$waldtest[1]
    )
  })
}
jsonlite::write_json(out, "expected.json", digits = NA, auto_unbox = TRUE, null = "null")
