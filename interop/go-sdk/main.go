// The Go SDK's peer carries out the orders on standard input until it ends. interop/peers.py describes them.
package main

import (
	"context"
	"encoding/json"
	"log"
	"net"
	"os"

	"github.com/IBM/sarama"
	"github.com/cloudevents/sdk-go/protocol/kafka_sarama/v2"
	"github.com/cloudevents/sdk-go/v2/binding"
)

func main() {
	brokers := []string{net.JoinHostPort(os.Getenv("PEER_HOST"), os.Getenv("PEER_PORT"))}
	config := sarama.NewConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Producer.Partitioner = sarama.NewMurmur2Partitioner // the default hash is not Java's

	topic := os.Getenv("PEER_IN")
	consumer, err := kafka_sarama.NewConsumer(brokers, config, topic, topic)
	check(err)
	sender, err := kafka_sarama.NewSender(brokers, config, os.Getenv("PEER_OUT"))
	check(err)

	ctx := context.Background()
	go func() { check(consumer.OpenInbound(ctx)) }()
	go receive(ctx, consumer)
	send(ctx, sender)
}

func send(ctx context.Context, sender *kafka_sarama.Sender) {
	modes := map[string]context.Context{
		"binary":     binding.WithForceBinary(ctx),
		"structured": binding.WithForceStructured(ctx),
	}
	for orders := json.NewDecoder(os.Stdin); orders.More(); {
		var order description
		check(orders.Decode(&order))
		check(sender.Send(modes[order.Mode], binding.ToMessage(order.toEvent())))
	}
}

func receive(ctx context.Context, consumer *kafka_sarama.Consumer) {
	reports := json.NewEncoder(os.Stdout)
	for {
		message, err := consumer.Receive(ctx)
		check(err)
		received, err := binding.ToEvent(ctx, message)
		if err == nil {
			err = received.Validate()
		}
		if err == nil {
			check(reports.Encode(describe(received)))
		} else {
			check(reports.Encode(map[string]string{"refused": err.Error()}))
		}
		check(message.Finish(nil))
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
