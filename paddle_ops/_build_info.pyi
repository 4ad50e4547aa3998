compiler: str
torch_version: str
cpu_libraries: str
cuda_architectures: str
cuda_version: str
cuda_left_out: str
