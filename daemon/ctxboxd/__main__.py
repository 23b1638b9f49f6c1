from ctxboxd.main import main

main()
