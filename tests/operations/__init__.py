"""Plan, dispatch and combine: their arguments, results and gradients."""
