"""The benchmark, the doctor and the cost model."""
