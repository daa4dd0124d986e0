version: 1
formatters:
  plain:
    format: "%(asctime)s %(message)s"
    datefmt: "%H:%M:%S"
handlers:
  console:
    class: expmgr.console.CurrentStreamHandler
    formatter: plain
root:
  level: INFO
  handlers: [console]
loggers:
  httpx: {level: WARNING}
  botocore: {level: WARNING}
  aiobotocore: {level: WARNING}
disable_existing_loggers: false
