# Reads a table of counts by run, period and 1% bin, and adds mgcv's tensor smooth of log-odds and
# time, at the rows that have no trials. Usage: Rscript tensor.R FILE
suppressMessages(library(mgcv))

file <- commandArgs(TRUE)[1]
rows <- read.csv(file)
for (run in unique(rows$run)) {
  is_run <- rows$run == run
  counts <- rows[is_run & rows$n > 0, ]
  model <- bam(cbind(y, n - y) ~ te(x, time, k = c(5, 10)), binomial, counts, method = "fREML")
  rows$fitted[is_run] <- predict(model, rows[is_run, ], type = "response")
}
write.csv(rows, file, row.names = FALSE)
