from ctxbox.main import main

main()
