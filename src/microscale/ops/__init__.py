"""The public tensor operations. Each checks its arguments once and picks a backend.

Each but `prepare` is also a torch.library operator, for autograd, torch.compile and meta tensors.
Plain eager calls go straight to the backend, because the dispatcher costs more than a small
matmul does.
"""
