package main

import (
	"encoding/json"

	"github.com/cloudevents/sdk-go/v2/binding/spec"
	"github.com/cloudevents/sdk-go/v2/event"
	"github.com/cloudevents/sdk-go/v2/types"
)

// description is an event as the tests write and read it.
type description struct {
	Mode       string          `json:"mode,omitempty"`
	Attributes map[string]any  `json:"attributes"`
	JSON       json.RawMessage `json:"json,omitempty"`
	Text       *string         `json:"text,omitempty"`
	Base64     []byte          `json:"base64,omitzero"`
}

func (d description) toEvent() *event.Event {
	made := event.New()
	for name, value := range d.Attributes {
		check(spec.V1.SetAttribute(made.Context, name, value))
	}
	switch contentType := made.DataContentType(); {
	case d.JSON != nil:
		check(made.SetData(contentType, d.JSON))
	case d.Text != nil:
		made.DataEncoded = []byte(*d.Text)
	case d.Base64 != nil:
		check(made.SetData(contentType, d.Base64))
	}
	return &made
}

func describe(received *event.Event) description {
	attributes := map[string]any{}
	for name, value := range received.Extensions() {
		attributes[name] = value
	}
	for _, attribute := range spec.V1.Attributes() {
		if value := attribute.Get(received.Context); value != nil {
			text, err := types.Format(value)
			check(err)
			attributes[attribute.Name()] = text
		}
	}
	return description{Attributes: attributes, Base64: received.Data()}
}
