"""The program of a Python session.

It runs on the user's Python, from 3.6 on, so it keeps to old syntax and quotes its annotations. The project is first
on the path once a call runs, so what it needs of the standard library is imported before that, except for asyncio.
"""
