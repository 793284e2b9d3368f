# Brokers for channels/kafka.toml and channels/amqp.toml. Without Docker, use scripts/brokers.
services:
  kafka:
    image: apache/kafka:4.2.1
    ports: ["127.0.0.1:9092:9092"]
  rabbitmq:
    image: rabbitmq:4.2
    ports: ["127.0.0.1:5672:5672"]
