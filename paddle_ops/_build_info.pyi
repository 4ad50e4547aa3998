compiler: str
torch_version: str
cpu_libraries: str
cuda_architectures: str
