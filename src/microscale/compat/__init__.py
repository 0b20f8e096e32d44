"""The APIs of DeepGEMM, DeepEP and MSLK, implemented on microscale for every backend."""
