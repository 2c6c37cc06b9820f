# Writes step.json, R's searches for test_selection_by_likelihood.py: Rscript make_step.R
library(MASS)

# The same numbers as `problem` in the test.
i <- 1:150
wave <- function(j) sin(i * i * j / 7 + j) + cos(i) / 2
d <- data.frame(u = wave(1), v = wave(2), s = wave(3), t = wave(4), g = letters[1 + i %% 3],
                w = 1 + i %% 2, o = cos(3 * i) / 4)
eta <- with(d, 0.8 * u - 0.3 * v + 0.7 * u * (g == "b"))
noise <- ((i * i * 37) %% 101 + 0.5) / 101
d$b <- as.numeric(eta > qlogis(noise))
d$k <- floor(-4 * exp(eta) * log(noise))
d$z <- exp(eta) * (0.2 + noise)

answers <- function(response, name, link, fit) {
  searches <- list()
  for (start in c("null", "full")) for (criterion in c("aic", "bic")) {
    scope <- reformulate(c("u * g", "v", "s", "t", "offset(o)"), response)
    from <- if (start == "full") scope else reformulate("offset(o)", response)
    found <- stepAIC(eval(fit(from)), list(upper = scope, lower = ~ offset(o)), trace = 0,
                     k = if (criterion == "aic") 2 else log(nrow(d)), direction = "both")
    searches[[length(searches) + 1]] <- list(
      start = start, criterion = criterion, terms = I(labels(terms(found))),
      steps = nrow(found$anova), aic = AIC(found), deviance = deviance(found))
  }
  list(response = response, family = name, link = link, searches = searches)
}

tight <- glm.control(1e-13, 200)
by_glm <- function(family) function(f) bquote(glm(.(f), .(family), d, w, control = tight))
jsonlite::write_json(list(
  answers("b", "binomial", "logit", by_glm(quote(binomial()))),
  answers("b", "binomial", "probit", by_glm(quote(binomial("probit")))),
  answers("k", "poisson", "log", by_glm(quote(poisson()))),
  answers("z", "gamma", "log", by_glm(quote(Gamma("log")))),
  answers("k", "negative_binomial", "log", function(f) bquote(glm.nb(.(f), d, w, control = tight)))
), "step.json", digits = I(13), auto_unbox = TRUE)
