"""Prints the device's memory limit, for the gateway, which can't load MLX itself."""

from worker.model import device

if __name__ == "__main__":
    print(device.memory_limit())
