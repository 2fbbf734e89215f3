"""`estimate` and `explain`: what traces alone can say. A check never imports this package."""
