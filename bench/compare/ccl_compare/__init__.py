"""The benchmark that ./dev bench runs. pack.py makes one program of these modules."""
