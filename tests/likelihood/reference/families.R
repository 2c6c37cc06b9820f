# Writes families.csv and families.json, R's fits of every family and link. Run it in this folder.
suppressMessages({library(MASS); library(statmod); library(sandwich); library(jsonlite)})
set.seed(1)
n <- 150
d <- data.frame(x = round(runif(n), 3), g = sample(letters[1:3], n, TRUE), w = sample(1:3, n, TRUE),
                t = round(runif(n, 1, 1.05), 3), n = sample(2:9, n, TRUE))
level <- 1 + d$x + 0.4 * (d$g == "b")
d$won <- rbinom(n, 1, level / 5)
d$k <- rbinom(n, d$n, plogis(qlogis(level / 5) + rnorm(n, 0, 0.4)))
d$count <- rnbinom(n, size = 3, mu = 3 * level)
d$size <- round(rgamma(n, 6, 6 / level), 4)
d$claim <- round(rgamma(n, rpois(n, 1.5 * level), 2), 4)
write.csv(d, "families.csv", row.names = FALSE)
new <- d[1:3, ]
tight <- glm.control(1e-15, 500)
powers <- c(log = 0, identity = 1, sqrt = 0.5, inverse = -1)

fit_of <- function(formula, family, start = NULL) {
  if (is.null(start)) {
    y <- model.response(model.frame(formula, d))
    mean <- if (is.matrix(y)) sum(y[, 1]) / sum(y) else mean(y)
    start <- c(family$linkfun(mean), rep(0, ncol(model.matrix(formula, d)) - 1))
  }
  # glm stops on the deviance, which settles long before the errors do.
  for (again in 1:40) {
    fit <- suppressWarnings(do.call(glm, list(formula, family, d, weights = quote(w), start = start,
                                              control = tight)))
    start <- coef(fit)
  }
  fit
}

# The exact ends, which confint finds by interpolation.
profile_ends <- function(fit, dispersion) {
  X <- model.matrix(fit)
  offset <- if (is.null(fit$offset)) 0 else fit$offset
  se <- sqrt(diag(summary.glm(fit)$cov.unscaled) * dispersion)
  t(sapply(2:3, function(j) sapply(c(-1, 1), function(side) {
    excess <- function(b) {
      start <- coef(fit)[-j] + (b - coef(fit)[j]) * vcov(fit)[-j, j] / vcov(fit)[j, j]
      held <- suppressWarnings(glm.fit(X[, -j], fit$y, fit$prior.weights, start = start,
                                       offset = offset + b * X[, j], family = fit$family, control = tight))
      held$deviance - fit$deviance - qnorm(0.975)^2 * dispersion
    }
    # glm.fit stops where its start has a mean out of range.
    tryCatch(uniroot(excess, coef(fit)[j] + side * c(1, 2.4) * se[j], tol = 1e-12)$root,
             error = function(e) NA)
  })))
}

case <- function(response, name, link, power = NULL) {
  text <- paste(response, "~ x + g", if (link %in% c("log", "logit", "cloglog")) "+ offset(log(t))")
  formula <- as.formula(text)
  own <- sub("inverse_squared", "1/mu^2", link)
  extra <- list()
  if (name == "negative_binomial") {
    first <- do.call(glm.nb, list(formula, d, weights = quote(w), link = as.name(link),
                                  start = coef(fit_of(formula, poisson(link))), control = glm.control(1e-13, 100)))
    extra <- list(theta = first$theta, theta_se = first$SE.theta, loglik = logLik(first), aic = AIC(first))
    family <- negative.binomial(first$theta, link)
  } else if (name == "tweedie") {
    family <- tweedie(power, powers[[link]])
  } else {
    family <- get(switch(name, gamma = "Gamma", inverse_gaussian = "inverse.gaussian", name))(make.link(own))
  }
  fit <- fit_of(formula, family)
  dispersion <- if (name == "negative_binomial") 1 else summary(fit)$dispersion
  known <- name %in% c("binomial", "poisson", "negative_binomial")
  table <- summary(fit, dispersion = if (known) 1)$coefficients
  without <- function(term) fit_of(update(formula, paste(". ~ . -", term)), family)$deviance
  linear <- predict(fit, new, se.fit = TRUE, dispersion = dispersion)
  found <- list(
    formula = text, family = name, link = link, power = power, coef = coef(fit), se = table[, 2],
    pvalues = table[, 4], deviance = fit$deviance, null_deviance = without("x - g"),
    dispersion = dispersion, loglik = logLik(fit), aic = AIC(fit),
    fitted = fitted(fit)[1:3], residuals = residuals(fit, "response")[1:3],
    deviance_residuals = residuals(fit)[1:3], pearson_residuals = residuals(fit, "pearson")[1:3],
    hat = hatvalues(fit)[1:3], robust = sqrt(diag(vcovHC(fit, "HC3"))), linear_se = linear$se.fit,
    drops = c(without("x"), without("g")) - fit$deviance, profile = profile_ends(fit, dispersion)
  )
  if (link == "logit") found$confint <- suppressMessages(confint(fit))
  found[names(extra)] <- extra
  lapply(Filter(Negate(is.null), found), function(v) if (is.matrix(v)) unname(v) else as.vector(v))
}

each <- function(response, name, links, ...) lapply(links, function(link) case(response, name, link, ...))
chances <- c("logit", "probit", "cloglog", "log", "identity")
rates <- c("log", "identity", "sqrt")
cases <- c(
  each("won", "binomial", chances), each("cbind(k, n - k)", "binomial", chances),
  each("cbind(k, n - k)", "quasibinomial", c("logit", "probit")),
  each("count", "poisson", rates), each("count", "quasipoisson", "log"),
  each("count", "negative_binomial", rates),
  each("size", "gaussian", c(rates, "inverse")), each("size", "gamma", c(rates, "inverse")),
  each("size", "inverse_gaussian", c(rates, "inverse", "inverse_squared")),
  each("claim", "tweedie", "log", 1.5), each("claim", "tweedie", "log", 1),
  each("size", "tweedie", c(rates, "inverse"), 2.6)
)
lines <- sapply(cases, toJSON, digits = I(12), auto_unbox = TRUE, na = "null")
writeLines(c("[", paste(lines, collapse = ",\n"), "]"), "families.json")
