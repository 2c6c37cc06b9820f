# Writes rows.csv, and lm's answers for some written and some random formulas. Run it in this folder.
library(splines)
set.seed(1)
n <- 200
d <- data.frame(
  y = round(rnorm(n), 3), x = round(rnorm(n), 3), z = round(runif(n, 1, 9), 3),
  w = round(rnorm(n), 3), m = sample(c(10, 20, 30), n, TRUE), g = sample(c("a", "b", "c"), n, TRUE),
  h = sample(c("no", "yes"), n, TRUE), f = runif(n) < 0.4, e = runif(n) < 0.5
)
write.csv(d, "rows.csv", row.names = FALSE, quote = FALSE)

# These have R's own columns, in its order.
same_columns <- c(
  "x * f", "x + x:f", "x * I(w > 0)", "x:as.numeric(f)", "g + x %in% g",
  "C(factor(m), contr.treatment(3))", "C(factor(g), contr.treatment(3, base = 2))",
  "C(factor(g), contr.treatment(3, 3))", "C(factor(m), contr.treatment(n = 3, base = 2))",
  "C(factor(g), contr.sum(3))", "C(factor(m), contr.helmert(3))", "C(factor(m), contr.poly(3))",
  "C(factor(m), contr.SAS(3))"
)
same_span <- c("g:factor(x > 0)", "h %in% g", "g:h + x:g")

factors <- c(
  "g", "h", "factor(f)", "factor(w > 0)", "factor(!e)", "factor(m)", "ordered(m)", "cut(z, 3)",
  "C(factor(m), contr.sum(3))", "factor(g == 'a')", "ifelse(w > 0, 'p', 'q')"
)
numbers <- c("x", "log(z)", "poly(z, 2)", "ns(w, df = 3)", "scale(w)", "as.numeric(e)")
random <- function() {
  pool <- sample(c(sample(factors, 3), sample(numbers, 1)))
  build <- function(own) {
    if (length(own) == 1) return(own)
    left <- seq_len(sample(length(own) - 1, 1))
    operators <- c("+", "+", ":", ":", "*", "/")
    text <- paste(build(own[left]), sample(operators, 1), build(own[-left]))
    if (runif(1) < 0.4) paste0("(", text, ")") else text
  }
  paste0(sample(c("", "", "0 + "), 1), build(pool[seq_len(sample(2:4, 1))]))
}
# R takes a margin for present if an earlier term contains it, even beside a number. Its columns
# then span less than all the products of the terms' dummies.
is_whole <- function(right) {
  terms <- terms(as.formula(paste("y ~", right)))
  rank <- qr(model.matrix(terms, d))$rank
  attr(terms, "factors")[attr(terms, "factors") > 0] <- 2L
  rank == qr(model.matrix(terms, d))$rank
}
same_span <- c(same_span, Filter(is_whole, unique(replicate(200, random()))))

case <- function(right, with_coef) {
  fit <- lm(as.formula(paste("y ~", right)), d)
  answers <- list(rank = fit$rank, rss = deviance(fit), fitted = unname(fitted(fit)[1:3]))
  c(answers, if (with_coef) list(coef = unname(coef(fit))))
}
cases <- c(Map(case, same_columns, TRUE), Map(case, same_span, FALSE))
jsonlite::write_json(cases, "answers.json", digits = 12, auto_unbox = TRUE)
