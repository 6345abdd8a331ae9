# torch-directml asks for the first function by its number.
101 stdcall D3D12CreateDevice(ptr long ptr ptr)
@ stdcall D3D12SerializeVersionedRootSignature(ptr ptr ptr)
