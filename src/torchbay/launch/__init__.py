"""Starting workers, or joining those that another launcher has started."""
