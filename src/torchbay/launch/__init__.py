"""Starting workers, or joining those that torchrun started."""
