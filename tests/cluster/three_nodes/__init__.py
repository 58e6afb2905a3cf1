"""A package, so that its tests share one cluster, which ends before other tests start theirs."""
