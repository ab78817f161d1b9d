"""Which parameters of a simulator explain the data?"""
