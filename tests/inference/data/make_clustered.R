# Writes clustered.csv and clustered.json beside itself: cd here, then Rscript make_clustered.R.
suppressMessages({library(clubSandwich); library(sandwich); library(jsonlite)})
set.seed(1)
sizes <- c(1, 2, 2, 3, 4, 6, 9, 13, 20, 31, 45, 64)
g <- sample(rep(seq_along(sizes), sizes))
n <- length(g)
d <- data.frame(g = g, h = sample(9, n, TRUE), m = sample(14, n, TRUE),
                t = sample(c(1:17, 21, 30), n, TRUE), f = sample(c("a", "b", "c"), n, TRUE),
                x = round(rnorm(n) + rnorm(12)[g], 2), z = round(rexp(n), 2),
                treated = as.numeric(g %% 3 == 0), w = round(rexp(n) + 0.1, 2))
signal <- 0.5 * d$x + 0.3 * d$z + rnorm(12, sd = 0.4)[g]
d$y <- round(signal + rnorm(n) * (1 + d$z / 2), 2)
d$k <- rpois(n, exp(0.7 * signal + 0.5))
d$b <- rbinom(n, 1, plogis(signal))
d$p <- round(rgamma(n, 3, 3 / exp(0.4 * signal)), 3)
d$twice <- 2 * d$x
write.csv(d, "clustered.csv", row.names = FALSE, quote = FALSE)

tight <- glm.control(1e-16, 200)
cases <- list()
add <- function(id, formula, family = NULL, link = NULL, weighted = FALSE, dummies = FALSE) {
  f <- as.formula(sub("twice + ", "", sub("C(g)", "factor(g)", formula, fixed = TRUE), fixed = TRUE))
  arguments <- c(list(f, data = d), if (weighted) list(weights = d$w))
  fit <- if (is.null(family)) do.call(lm, arguments) else {
    made <- get(sub("gamma", "Gamma", family))(link = link)
    do.call(glm, c(arguments, list(family = made, control = tight)))
  }
  v <- vcovCR(fit, d$g, "CR2")
  names <- rownames(v)
  both <- t(sapply(c("x", "z"), function(name) as.numeric(names == name)))
  joint <- Wald_test(fit, both, v, test = "HTZ")
  single <- Wald_test(fit, c(1, -2) %*% both, v, test = "HTZ")
  table <- coef_test(fit, v)
  case <- list(id = id, formula = formula, family = family, link = link, weighted = weighted,
               dummies = dummies, se = table$SE, df = table$df_Satt, p = table$p_Satt,
               upper = conf_int(fit, v)$CI_U,
               joint = c(joint$Fstat, joint$df_denom, joint$p_val),
               single = c(single$Fstat, single$df_denom, single$p_val))
  if (!dummies) {
    case$cr3 <- unname(as.matrix(vcovCR(fit, d$g, "CR3"))) * 11 / 12
    case$three <- unname(vcovCL(fit, d[c("g", "h", "m")], type = "HC1", multi0 = FALSE))
    case$dk <- unname(vcovPL(fit, cluster = d$g, order.by = d$t, adjust = FALSE))
    case$dk5 <- unname(vcovPL(fit, cluster = d$g, order.by = d$t, lag = 5, adjust = FALSE))
  }
  cases[[length(cases) + 1]] <<- case
}
add("plain", "y ~ x + z + treated + f")
add("aliased", "y ~ x + twice + z")
add("origin", "y ~ 0 + x + z")
add("weighted", "y ~ x + z + treated + f", weighted = TRUE)
add("dummies", "y ~ x + z + C(g)", dummies = TRUE)
add("weighted-dummies", "y ~ x + z + C(g)", weighted = TRUE, dummies = TRUE)
add("logit", "b ~ x + z + treated", "binomial", "logit")
add("probit", "b ~ x + z", "binomial", "probit")
add("poisson", "k ~ x + twice + z + f", "poisson", "log", weighted = TRUE)
add("poisson-dummies", "I(k + 1) ~ x + z + C(g)", "poisson", "log", dummies = TRUE)
add("gamma", "p ~ x + z", "gamma", "log")
writeLines(c("[", paste(sapply(cases, toJSON, digits = I(12), auto_unbox = TRUE, null = "null"),
                        collapse = ",\n"), "]"), "clustered.json")
