"""Find out, on real tensors, whether a split or a lower validation size would change a result.

That depends on values, which no signature holds. So each trial compares anew, and nothing is stored.
"""
