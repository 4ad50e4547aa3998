"""Row-sparse tensors, as the gradients of embedding tables are."""
