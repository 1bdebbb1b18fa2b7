"""What column-major libraries record of their calls: TunableOp, hipBLASLt and rocBLAS."""
