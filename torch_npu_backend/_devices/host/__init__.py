"""The `host` device: generated C++ on the CPU's vector units. It is not an NPU."""
