from expmgr.cli import main

main()
