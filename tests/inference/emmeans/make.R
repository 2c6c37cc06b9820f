# Writes trial.csv and answers.json. Run it in this folder: Rscript make.R
library(emmeans)
library(splines)
set.seed(18)
n <- 150
d <- data.frame(
  arm = sample(c("high", "low", "placebo", "usual"), n, TRUE),
  site = sample(c("A", "B", "C"), n, TRUE, c(3, 2, 1.5)),
  smoker = runif(n) < 0.4, dose = sample(c(1, 2, 5), n, TRUE), ward = sample(12, n, TRUE),
  age = round(rnorm(n, 55, 10), 1), t = round(runif(n, 0.5, 4), 2), w = sample(4, n, TRUE)
)
eta <- 0.5 * (d$arm == "high") - 0.4 * (d$arm == "usual") + 0.3 * d$smoker + (d$age - 55) / 30
d$y <- round(10 + 2 * eta + rnorm(n), 2)
d$cured <- rbinom(n, 1, plogis(eta))
d$visits <- rnbinom(n, mu = d$t * exp(1 + eta), size = 4)
d$cost <- round(rgamma(n, 6, 6 / exp(3 + eta / 2)), 2)
d$clinic <- ifelse(d$arm == "low" & d$site == "C", "B", d$site)
write.csv(d, "trial.csv", row.names = FALSE, quote = FALSE)

tight <- glm.control(1e-15, 200)
cases <- list()
add <- function(id, formula, fit, options = NULL, name = "arm", by = NULL, at = NULL,
                adjust = "tukey", scale = "link", ...) {
  grid <- emmeans(fit, name, by = by, at = as.list(at), ...)
  means <- summary(grid, type = "response")
  if (scale == "response") grid <- regrid(grid)
  type <- if (scale == "ratio") "response" else "link"
  differences <- summary(pairs(grid), infer = TRUE, adjust = adjust, type = type)
  first <- 2 + length(by)
  cases[[id]] <<- list(
    formula = formula, options = options, name = name, by = by, at = at, adjust = adjust,
    scale = scale, means = unname(as.matrix(means[first + c(0, 1, 3, 4)])),
    pairs = unname(as.matrix(differences[c(first + 0:1, ncol(differences) - 1:0, first + 3:4)]))
  )
}
linear <- function(id, formula, ...) add(id, formula, lm(as.formula(formula), d), ...)
general <- function(id, formula, family, options, ...) {
  fit <- do.call(glm, list(as.formula(formula), family, quote(d), control = tight))
  add(id, formula, fit, options, ...)
}

for (adjust in c("tukey", "bonferroni", "sidak", "scheffe", "holm", "hochberg", "fdr", "none")) {
  linear(adjust, "y ~ arm + site + age", adjust = adjust)
}
linear("crossed", "y ~ arm * site + arm:age + smoker")
linear("by", "y ~ arm * site + age", by = "site")
linear("by_two", "y ~ arm * smoker + site * age", by = c("smoker", "site"))
linear("at", "y ~ arm * age + site", at = list(age = c(40, 65), site = c("A", "C")))
linear("by_number", "y ~ arm * age", by = "age", at = list(age = c(40, 65)))
linear("number", "y ~ arm * poly(age, 2)", name = "age", at = list(age = c(40, 50, 70)))
linear("transforms", "y ~ arm * log(age) + ns(t, 3) + factor(dose)")
linear("coded_number", "y ~ 0 + factor(dose) * smoker + factor(ward)", name = "dose")
linear("empty_cell", "y ~ arm * clinic + age", adjust = "none")
linear("empty_cell_by", "y ~ arm * clinic + age", by = "clinic")
linear("empty_cell_holm", "y ~ arm * clinic + age", by = "clinic", adjust = "holm")
f <- "y ~ arm + site + age"
add("weights", f, lm(y ~ arm + site + age, d, weights = w), list(weights = "w"))
fit <- lm(y ~ arm + site + age, d)
add("HC3", f, fit, list(cov = "HC3"), vcov. = sandwich::vcovHC(fit))
add("cluster", f, fit, list(cluster = "ward"), vcov. = sandwich::vcovCL(fit, ~ward), df = 11)

for (link in c("logit", "probit", "cloglog")) {
  general(link, "cured ~ arm + site * age", binomial(link), list(family = "binomial", link = link))
}
for (scale in c("response", "ratio")) {
  general(scale, "cured ~ arm + smoker + age", binomial(), list(family = "binomial"),
          by = "smoker", scale = scale)
}
f <- "visits ~ arm + site + age + offset(log(t))"
general("poisson", f, poisson(), list(family = "poisson"))
general("counts", f, poisson(), list(family = "poisson"), scale = "response")
general("quasipoisson", f, quasipoisson(), list(family = "quasipoisson"), df = n - 7)
general("sqrt", "visits ~ arm + age", poisson("sqrt"), list(family = "poisson", link = "sqrt"))
fit <- MASS::glm.nb(visits ~ arm + age, d, control = glm.control(1e-12, 200))
add("negative_binomial", "visits ~ arm + age", fit, list(family = "negative_binomial"), df = Inf)
general("gamma", "cost ~ arm + site + age", Gamma(), list(family = "gamma"))
general("inverse_gaussian", "cost ~ arm + age", inverse.gaussian(),
        list(family = "inverse_gaussian"), df = n - 5)

text <- sapply(cases, jsonlite::toJSON, digits = I(11), auto_unbox = TRUE, null = "null", na = "null")
writeLines(c("{", paste0('"', names(cases), '": ', text, collapse = ",\n"), "}"), "answers.json")
