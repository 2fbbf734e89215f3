"""Find out, on real tensors, whether a split or a lower validation size would change a result."""
